-- A Wireshark dissector for rfx's extensions to RoCEv2, which docs/protocol.md defines.
--
--     wireshark -X lua_script:/usr/share/rfx/rfx.lua FILE
--
-- It takes UDP port 4791, and hands each standard packet to Wireshark's own dissector: also those
-- that it finds behind a mark, a digest or a delivery stream.

local UDP_PORT, BTH, ICRC = 4791, 12, 4
local REPORT, PROBE, TIMES, DATA, STATUS, PADDED = 0xe0, 0xe1, 0xe2, 0xf4, 0xf5, 0xf6
local TRIAL, OPEN, SWITCH = 0xf7, 0xf8, 0xf9
-- The frames of older captures, in which each connection had frames of its own.
local OLD_DATA, OLD_STATUS, OLD_PADDED = 0xf0, 0xf1, 0xf2
local PATH_BODY, CHUNK_HEADER = 36, 12
local MARKED_EXPLICIT, MARKED = 0xe4, 0xe8
-- A gap in a stream is given up once the stream has run MAX_SPAN beyond it.
local MAX_PACKET, MAX_SPAN, WRAP = 4096 + 128, 2 * 1024 * 1024, 4294967296

local names = {
    [REPORT] = "Report", [PROBE] = "Probe", [TIMES] = "Times",
    [DATA] = "Data", [STATUS] = "Status", [PADDED] = "Padded",
    [TRIAL] = "Offload trial", [OPEN] = "Offload is open", [SWITCH] = "Switch to offload",
    [OLD_DATA] = "Data", [OLD_STATUS] = "Status", [OLD_PADDED] = "Padded",
}
for marks = 1, 7 do
    names[MARKED + marks] = "Marked request"
end
for marks = 0, 3 do
    names[MARKED_EXPLICIT + marks] = "Marked request"
end

-- How many bytes of headers lie between the BTH and the digest, by RC opcode.
local before_digest = {
    [0x00] = 0, 0, 0, 4, 0, 4, 16, 0, 0, 4, 16, 20, 16, 4, 0, 4, 4,
    [0x12] = 12, [0x13] = 28, [0x14] = 28, [0x16] = 4, [0x17] = 4, [0x1c] = 20, [0x1d] = 16,
}
for opcode in pairs(before_digest) do
    names[0xc0 + opcode] = "Digested packet"
end

local syndromes = {
    [0x1f] = "ACK", [0x60] = "NAK, sequence error", [0x61] = "NAK, invalid request",
    [0x62] = "NAK, remote access", [0x63] = "NAK, remote operation",
}

local rfx = Proto("rfx", "rfx extensions to RoCEv2")
local fields = {}

local function define(kind, name, label, ...)
    fields[name] = ProtoField[kind]("rfx." .. name, label, ...)
end

define("uint8", "opcode", "Opcode", base.HEX, names)
define("uint24", "destqp", "Destination queue pair", base.HEX)
define("bool", "ackreq", "Asks for an answer", 8, nil, 0x80)
define("uint24", "psn", "Sequence number")
define("uint64", "digest", "Digest", base.HEX)
define("bool", "mark.require_commit", "Requires a commit")
define("bool", "mark.require_explicit", "Requires an explicit commit")
define("bool", "mark.lone_reject", "May be rejected alone")
define("bool", "mark.timed", "Asks for times")
define("string", "hello.kind", "Kind")
define("uint32", "hello.from", "From queue pair", base.HEX)
define("uint32", "hello.to", "To queue pair", base.HEX)
define("bool", "hello.reflection", "Reflection", 32, nil, 1)
define("bool", "hello.digest", "Digest", 32, nil, 2)
define("bool", "hello.delivery", "Delivery", 32, nil, 8)
define("bool", "hello.old_delivery", "Delivery, older format", 32, nil, 4)
define("uint32", "hello.max_frame", "Longest frame")
define("uint32", "hello.epoch", "Epoch", base.HEX)
define("uint32", "hello.echo", "Receiver's epoch", base.HEX)
define("uint8", "hello.mode", "Commit mode", base.DEC, { [0] = "off", "polled", "explicit" })
define("bool", "hello.has_tag", "Has the receiver's tag", 8, nil, 1)
define("bool", "hello.filters", "Refuses untagged packets", 8, nil, 2)
define("bool", "hello.takes_replies", "Takes replies", 8, nil, 4)
define("uint16", "hello.tag", "Tag", base.HEX)
define("uint32", "hello.first_psn", "First PSN expected")
define("uint32", "hello.sent_untagged", "PSNs sent without a tag")
define("uint32", "hello.taken_untagged", "PSNs taken without a tag")
define("uint32", "hello.path_qpn", "Path's end, number", base.HEX)
define("uint32", "hello.path_id", "Path's end, id", base.HEX)
define("uint16", "hello.offload_port", "Offload port")
define("uint16", "hello.presence_port", "Presence port")
define("uint8", "report.syndrome", "Syndrome", base.HEX, syndromes)
define("uint24", "report.msn", "Message sequence number")
define("bool", "report.waiting", "Go on waiting", 8, nil, 1)
define("bool", "report.confirm", "Wants a confirmation", 8, nil, 4)
define("uint24", "report.from", "Lists from PSN")
define("uint24", "report.placed", "Placed before PSN")
define("uint32", "report.reason", "Reason")
define("uint24", "reject.psn", "Rejected alone, PSN")
define("uint32", "reject.reason", "Rejected alone, reason")
define("uint24", "reply.psn", "Replied to, PSN")
define("bytes", "reply.data", "Reply")
define("uint64", "times.placed", "Placed (ns)")
define("uint64", "times.seen", "Seen (ns)")
define("uint64", "times.decided", "Decided (ns)")
define("bool", "path.reroute", "Asks for another source port", 8, nil, 0x80)
define("uint32", "path.from", "Sender's end", base.HEX)
define("uint32", "path.to", "Receiver's end", base.HEX)
define("uint32", "path.number_high", "Frame number, high bits")
define("uint32", "path.largest", "Highest frame received")
define("uint16", "path.run", "Frames received in a row")
define("uint16", "path.horizon", "Frames back to the oldest in flight")
define("uint8", "path.delay", "Age of the highest (4 us)")
define("uint8", "path.round", "Round")
define("uint16", "path.credit", "Credit (frames)")
define("uint16", "path.gap", "Frames missing below")
define("uint16", "path.range", "Frames received below those")
define("uint24", "chunk.qp", "Chunk for queue pair", base.HEX)
define("uint16", "chunk.tag", "Its tag", base.HEX)
define("uint16", "chunk.length", "Its length")
define("uint32", "chunk.offset", "Its stream offset")
define("uint32", "delivery.tag", "Tag", base.HEX)
define("uint32", "delivery.offset", "Stream offset")
define("uint32", "delivery.padded", "Padded packet received, length")
define("uint32", "delivery.acknowledged", "First missing byte")
define("bool", "delivery.whole", "Reports all that arrived", 8, nil, 0x80)
define("uint24", "delivery.echo", "Newest frame received")
define("uint16", "delivery.delay", "Its age (us)")
define("uint16", "delivery.credit", "Credit (frames)")
define("uint32", "delivery.range.start", "Received from")
define("uint32", "delivery.range.end", "Received up to")
define("uint32", "delivery.packets", "Packets that this frame completes")
rfx.fields = fields

local ports = DissectorTable.get("udp.port")
local standard = ports:get_dissector(UDP_PORT)

-- Adds fields, each given as its name, offset and length, as far as the capture has them.
local function add(tree, tvb, layout)
    for i = 1, #layout, 3 do
        local at, len = layout[i + 1], layout[i + 2]
        if at + len <= tvb:len() then
            tree:add(fields[layout[i]], tvb(at, len))
        end
    end
end

local function announce(pinfo, text)
    pinfo.cols.protocol = "rfx"
    pinfo.cols.info:set(text)
end

local function as_tvb(bytes, title)
    return ByteArray.new(bytes, true):tvb(title)
end

local function hello(tvb, pinfo, root)
    local mad = BTH + 8
    if tvb:len() < mad + 72 or tvb(0, 1):uint() ~= 0x64 or tvb(5, 3):uint() ~= 1
        or tvb:raw(mad, 3) ~= "\1\78\1" or tvb:raw(mad + 37, 3) ~= "\2rf"
        or tvb(mad + 16, 2):uint() ~= 0x10 then
        return
    end
    local kind = "ask"
    if tvb(mad + 3, 1):uint() ~= 1 then
        kind = tvb(mad + 4, 2):uint() == 0 and "answer" or "refusal"
    end
    local tree = root:add(rfx, tvb(mad, math.min(92, tvb:len() - mad)), "rfx Hello")
    tree:add(fields["hello.kind"], tvb(mad + 3, 3), kind)
    add(tree, tvb(mad):tvb(), {
        "hello.from", 40, 4, "hello.to", 44, 4,
        "hello.reflection", 48, 4, "hello.digest", 48, 4, "hello.delivery", 48, 4,
        "hello.old_delivery", 48, 4,
        "hello.max_frame", 52, 4, "hello.epoch", 56, 4, "hello.echo", 60, 4, "hello.mode", 64, 1,
        "hello.has_tag", 65, 1, "hello.filters", 65, 1, "hello.takes_replies", 65, 1,
        "hello.tag", 66, 2,
        "hello.first_psn", 68, 4, "hello.sent_untagged", 72, 4, "hello.taken_untagged", 76, 4,
        "hello.path_qpn", 80, 4, "hello.path_id", 84, 4, "hello.offload_port", 88, 2,
        "hello.presence_port", 90, 2,
    })
    announce(pinfo, ("Hello (%s) from QP=0x%06x"):format(kind, tvb(mad + 40, 4):uint()))
end

local function report(tvb, tree)
    add(tree, tvb, {
        "report.syndrome", 12, 1, "report.msn", 13, 3, "report.waiting", 16, 1,
        "report.confirm", 16, 1, "report.placed", 17, 3, "report.reason", 20, 4,
    })
    if tvb:len() < 28 then
        return
    end
    if tvb(16, 1):uint() % 4 >= 2 then
        add(tree, tvb, { "report.from", 25, 3 })
    end
    local at = 28
    for _ = 1, tvb(24, 1):uint() do
        local len = at < tvb:len() and tvb(at, 1):uint() or 0
        if len == 0 then
            add(tree, tvb, { "reject.psn", at + 1, 3, "reject.reason", at + 4, 4 })
        else
            add(tree, tvb, { "reply.psn", at + 1, 3, "reply.data", at + 4, len })
        end
        at = at + 4 + 4 * math.max(1, math.ceil(len / 4))
    end
end

-- The standard packet that a marked or digested one stands for.
local function unwrap(tvb, tree)
    local opcode, flags, rest = tvb(0, 1):uint(), tvb(8, 1):uint(), tvb:raw(9)
    local digested = opcode < REPORT
    if not digested then
        local marks = opcode < MARKED and 9 + 2 * (opcode - MARKED_EXPLICIT) or opcode - MARKED
        for _, name in ipairs({ "require_commit", "lone_reject", "timed", "require_explicit" }) do
            tree:add(fields["mark." .. name], tvb(0, 1), marks % 2)
            marks = math.floor(marks / 2)
        end
        opcode, digested = flags, flags % 0x80 >= 0x40
    end
    opcode = opcode % 0x20
    if digested and before_digest[opcode] then
        local at = BTH + before_digest[opcode]
        add(tree, tvb, { "digest", at, 8 })
        rest = rest:sub(1, at - 9) .. rest:sub(at)
    end
    local head = string.char(opcode) .. tvb:raw(1, 7) .. string.char(flags - flags % 0x80)
    return as_tvb(head .. rest, "Standard packet")
end

-- Each direction's stream, and for each frame the packets that it completed on the first pass.
local streams, completed

function rfx.init()
    streams, completed = {}, {}
end

local function distance(from, to)
    return (to - from + WRAP / 2) % WRAP - WRAP / 2
end

-- Moves the whole records at the start of a stream to `packets`, and steps over what is no record.
local function split(stream, packets)
    local bytes, at = stream.bytes, 1
    while at + 3 <= #bytes do
        local a, b, c, d = bytes:byte(at, at + 3)
        local len = a * 256 + b
        if a + c == 255 and b + d == 255 and len >= BTH and len <= MAX_PACKET and len % 4 == 0 then
            if at + 3 + len > #bytes then
                break
            end
            packets[#packets + 1] = bytes:sub(at + 4, at + 3 + len)
            at = at + len
        end
        at = at + 4
    end
    stream.bytes = bytes:sub(at)
end

local function reassemble(stream, offset, body)
    local packets = {}
    if #body > #(stream.ahead[offset] or "") then
        stream.ahead[offset] = body
    end
    while true do
        local first
        for start in pairs(stream.ahead) do
            first = first and distance(first, start) > 0 and first or start
        end
        if not first then
            return packets
        end
        if distance(stream.next, first) > 0 then
            -- What the peer has, and the capture missed, will not come again.
            local is_had = stream.acknowledged and distance(first, stream.acknowledged) >= 0
            if not is_had and distance(first, offset) < MAX_SPAN then
                return packets
            end
            stream.next, stream.bytes = first, ""
        end
        local new = stream.ahead[first]:sub(distance(first, stream.next) + 1)
        stream.ahead[first] = nil
        stream.bytes, stream.next = stream.bytes .. new, (stream.next + #new) % WRAP
        split(stream, packets)
    end
end

local function stream_name(from, to, tag)
    return ("%s %s %s"):format(tostring(from), tostring(to), tag)
end

-- Adds bytes to the stream that has this tag, and notes the packets that they complete.
local function follow(pinfo, tag, offset, bytes)
    local name, start = stream_name(pinfo.src, pinfo.dst, tag), offset < MAX_SPAN and 0 or offset
    streams[name] = streams[name] or { next = start, bytes = "", ahead = {} }
    local packets = completed[pinfo.number] or {}
    for _, packet in ipairs(reassemble(streams[name], offset, bytes)) do
        packets[#packets + 1] = packet
    end
    completed[pinfo.number] = packets
end

local function path_frame(tvb, pinfo, tree)
    add(tree, tvb, {
        "path.reroute", 1, 1, "path.from", 12, 4, "path.to", 16, 4, "path.number_high", 20, 4,
        "path.largest", 24, 4, "path.run", 28, 2, "path.horizon", 30, 2, "path.delay", 32, 1,
        "path.round", 33, 1, "path.credit", 34, 2,
    })
    local opcode, at = tvb(0, 1):uint(), PATH_BODY
    local stop = math.min(tvb:len(), tvb:reported_len() - ICRC)
    while opcode == STATUS and at + 4 <= stop do
        add(tree, tvb, { "path.gap", at, 2, "path.range", at + 2, 2 })
        at = at + 4
    end
    while opcode == DATA and at + CHUNK_HEADER <= stop do
        add(tree, tvb, {
            "chunk.qp", at + 1, 3, "chunk.tag", at + 4, 2, "chunk.length", at + 6, 2,
            "chunk.offset", at + 8, 4,
        })
        local body, len = at + CHUNK_HEADER, tvb(at + 6, 2):uint()
        if len > 0 and body + len <= stop and not pinfo.visited then
            follow(pinfo, tvb:raw(at, 6), tvb(at + 8, 4):uint(), tvb:raw(body, len))
        end
        at = body + len
    end
end

local function old_frame(tvb, pinfo, tree)
    local opcode = tvb(0, 1):uint()
    add(tree, tvb, {
        "delivery.tag", 12, 4,
        opcode == OLD_STATUS and "delivery.padded" or "delivery.offset", 16, 4,
        "delivery.acknowledged", 20, 4, "delivery.whole", 24, 1, "delivery.echo", 25, 3,
        "delivery.delay", 28, 2, "delivery.credit", 30, 2,
    })
    for at = 32, opcode == OLD_STATUS and tvb:reported_len() - ICRC - 8 or 0, 8 do
        add(tree, tvb, { "delivery.range.start", at, 4, "delivery.range.end", at + 4, 4 })
    end
    if tvb:len() < 32 or pinfo.visited then
        return
    end
    -- The two directions' tags are the same but for the order of their halves.
    local back = streams[stream_name(pinfo.dst, pinfo.src, tvb:raw(14, 2) .. tvb:raw(12, 2))]
    if back then
        back.acknowledged = tvb(20, 4):uint()
    end
    local len = tvb:reported_len() - ICRC - 32
    if opcode == OLD_DATA and len > 0 and tvb:len() >= 32 + len then
        follow(pinfo, tvb:raw(12, 4), tvb(16, 4):uint(), tvb:raw(32, len))
    end
end

local dissect

local function delivery(tvb, pinfo, root, tree)
    local read = tvb(0, 1):uint() >= DATA and path_frame or old_frame
    read(tvb, pinfo, tree)
    local packets = completed[pinfo.number] or {}
    for _, packet in ipairs(packets) do
        -- Wireshark expects an ICRC, which only the frame has.
        dissect(as_tvb(packet .. ("\0"):rep(ICRC), "Packet from the stream"), pinfo, root, true)
    end
    if #packets > 0 then
        tree:add(fields["delivery.packets"], #packets):set_generated()
        pinfo.cols.protocol = "rfx"
        pinfo.cols.info:prepend(("Data, packets completed: %d, the last: "):format(#packets))
    end
end

function dissect(tvb, pinfo, root, is_inner)
    local opcode = tvb:len() >= BTH and tvb(0, 1):uint()
    if not names[opcode] or (is_inner and opcode >= OLD_DATA) then
        -- A packet that it finds malformed must not hide those behind it.
        pcall(standard.call, standard, tvb, pinfo, root)
        return hello(tvb, pinfo, root)
    end
    local tree = root:add(rfx, tvb(), "rfx " .. names[opcode])
    add(tree, tvb, { "opcode", 0, 1, "destqp", 5, 3, "ackreq", 8, 1, "psn", 9, 3 })
    announce(pinfo, ("%s %d QP=0x%06x"):format(names[opcode], tvb(9, 3):uint(), tvb(5, 3):uint()))
    if opcode >= OLD_DATA then
        delivery(tvb, pinfo, root, tree)
    elseif opcode == REPORT then
        report(tvb, tree)
    elseif opcode == TIMES then
        add(tree, tvb, { "times.placed", 12, 8, "times.seen", 20, 8, "times.decided", 28, 8 })
    elseif opcode ~= PROBE then
        dissect(unwrap(tvb, tree), pinfo, root, true)
    end
end

function rfx.dissector(tvb, pinfo, root)
    dissect(tvb, pinfo, root, false)
end

ports:add(UDP_PORT, rfx)
