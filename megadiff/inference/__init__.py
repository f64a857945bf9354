"""Loading, generation, evaluation and export."""
