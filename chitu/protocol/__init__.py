"""Plain data that crosses a process or a layer boundary. No torch, no behaviour."""
