"""Loading, sharding and running the Hugging Face model, and its optimizer."""
