"""The Control API's definition and generated code."""
