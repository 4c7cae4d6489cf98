"""The page behind `minidl demo`: `page.html` asks, `server` listens, and `views` says what the model made of an image."""
