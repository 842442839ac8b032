"""The client, the server, and the transport between them."""
