"""Export of audited datasets for sharing, and verification of their watermark and metadata."""
