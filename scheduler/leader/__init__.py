"""What the leading scheduler keeps in memory, and the operations that it carries out."""
