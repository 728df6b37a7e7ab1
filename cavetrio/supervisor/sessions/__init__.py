"""Sessions: environments that are kept, with a shell, processes, files, ports and Python."""
