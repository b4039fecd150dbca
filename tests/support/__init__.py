"""What the tests share. The fixtures that hand these out are in tests/conftest.py.

client       a raw ACP client that records and validates every frame
wires        the byte transports that a client can sit on
view         what an editor would show, folded without any of the product's code
schema       validation against the official JSON schemas
backends     the scripted backend, driven by steps in the prompt
updates      builders of session updates
logs         whole logs: written, read back and tampered with
stores       stores that pause or misbehave, to give a host
shared_host  one host in a process that many clients can join
servers      `acp-host serve`, its tokens, and wires over WebSocket and Streamable HTTP
main_job     prompt, kill and load, for checking an installed copy
waiting      gates and polling, in place of sleeps
processes    running the command line, and finding what a test left behind
forking      starting a host without paying for its imports
databases    throw-away PostgreSQL clusters, and plain SQL on either database
needs        Node, and skipping where something is missing
"""
