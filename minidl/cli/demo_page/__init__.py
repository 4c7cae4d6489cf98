"""The page behind `minidl demo`: `page.js` asks, `server` listens, and `views` looks inside the model."""
