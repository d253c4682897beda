"""Turns RAM images and file trees into addresses in a space, and back."""
