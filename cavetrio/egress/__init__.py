"""The proxy, the only way to the network. Runs in the host and is trusted."""
