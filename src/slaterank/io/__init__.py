"""Files, frames and requests in; validated, ordered pages out."""
