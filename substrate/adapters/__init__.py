"""Lets other projects' harnesses use our sandboxes. Each module needs the extra of its name."""
