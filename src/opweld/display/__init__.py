"""Draw graphs and tables as HTML, for notebooks and for pages."""
