"""The two markers that identify a generated image: an invisible pixel watermark and IPTC metadata."""
