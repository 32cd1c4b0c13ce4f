"""What every process needs: children, signals, sockets, logs and the machine at hand."""
