"""HTML pages, charts and notebook output. This package displays results; the stages make the decisions."""
