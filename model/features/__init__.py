"""One encoder for each kind of column, and the layout that places their outputs."""
