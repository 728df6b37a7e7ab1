"""The `namespaces` level: each cell is pid 1 of its own pid, mount, network and IPC namespaces."""
