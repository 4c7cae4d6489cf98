"""The ops. Each primitive is a function on arrays with its gradient rule beside it, and the rest are built on those."""
