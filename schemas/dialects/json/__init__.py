"""JSON as a dialect: `shapes` declares what a document holds, and `text` reads and writes it."""
