"""What runs in the virtual machine beside the usual broker and worker. The host distrusts it."""
