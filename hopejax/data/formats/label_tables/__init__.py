"""Reads labels and splits from the table files in a dataset's directory.

`parsing` converts a file to rows, `columns` selects the label and split columns, `matching`
resolves each row to an image with `image_index`, and `reader` merges all tables of a dataset.
`split_lists` applies the tables that define only splits.
"""
