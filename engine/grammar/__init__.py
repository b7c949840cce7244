"""Following each sequence through its grammar, beside the step loop."""
