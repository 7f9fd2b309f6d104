"""What users may ask for, and how it is read from text. Imports no heavy package."""
