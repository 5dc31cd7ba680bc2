"""All that alters another module, so that instances can share a process."""
