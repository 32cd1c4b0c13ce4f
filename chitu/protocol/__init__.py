"""Plain data that crosses a process or a layer boundary. It needs no torch."""
