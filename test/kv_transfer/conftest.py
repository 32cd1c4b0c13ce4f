from support.worker_fixtures import key, tiny  # noqa: F401
