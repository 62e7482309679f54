"""The host's handles on a worker's other processes. A virtual machine's agent uses them too."""
