"""Takes a request from the server or the LLM class to the engine, and its outputs back.

`Client.admit` has `Admission` turn a prompt and its `SamplingParams` into the engine's requests.
The `Generation` that it returns submits them to a `Backend`, and turns their outputs into events.
"""
