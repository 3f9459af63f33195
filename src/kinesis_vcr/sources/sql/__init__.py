"""SQL over records: the syntax tree, the `payload` column and its fields, and the table that DuckDB reads."""
