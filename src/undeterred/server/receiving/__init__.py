"""Take what runs on other machines deliver."""
