"""Reading and editing `sandbox.yaml` and `.py-sandboxes`. Both load into one `Document`."""
