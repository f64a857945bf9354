"""The checkpoint format: manifest, writer and reader."""
