-- Wireshark has embedded Lua 5.1 to 5.4.
std = "min"
max_line_length = 100
read_globals = { "base", "ByteArray", "DissectorTable", "Proto", "ProtoField" }
