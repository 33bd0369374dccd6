"""Sign-language production: from text to glosses and pose frames."""
