#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rfx_fuzz::session::run(input);
});
