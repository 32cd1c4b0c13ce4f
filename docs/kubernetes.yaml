# One model on two pods. Build an image that has run `pip install .`, and name it below.
# When any rank fails, both pods exit, restart and meet again.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: chitu
spec:
  serviceName: chitu-ranks
  replicas: 2
  podManagementPolicy: Parallel  # the first is not ready until the second has joined
  updateStrategy: {type: OnDelete}  # both must have the same settings, so delete them together
  selector:
    matchLabels: {app: chitu}
  template:
    metadata:
      labels: {app: chitu}
    spec:
      terminationGracePeriodSeconds: 45  # beyond serve.drain_timeout
      containers:
        - name: chitu
          image: chitu:local
          command: [python, -m, chitu.serve]
          args:
            - models=Qwen3-8B
            - infer.pp_size=2
            - infer.num_nodes=2
            - infer.node_rank=$(NODE_RANK)
            - infer.rendezvous=chitu-0.chitu-ranks:29500
            - serve.host=0.0.0.0
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
          resources:
            limits: {cpu: "8", memory: 16Gi}
---
# Gives each pod a name, before it is ready.
apiVersion: v1
kind: Service
metadata:
  name: chitu-ranks
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: chitu}
---
# Only the first pod answers HTTP. It says 503 until the model has loaded.
apiVersion: v1
kind: Service
metadata:
  name: chitu
spec:
  selector: {statefulset.kubernetes.io/pod-name: chitu-0}
  ports:
    - {name: http, port: 21002}
---
# The links between ranks have no authentication, so only these pods may use them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: chitu
spec:
  podSelector:
    matchLabels: {app: chitu}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: chitu}
    - ports:
        - {port: 21002}
