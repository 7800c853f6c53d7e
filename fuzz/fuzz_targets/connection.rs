#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rfx_fuzz::connection::run(input);
});

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    if seed.is_multiple_of(4) {
        return libfuzzer_sys::fuzzer_mutate(data, size, max_size);
    }
    let mutant = rfx_fuzz::connection::mutate(&data[..size], seed);
    let size = mutant.len().min(max_size);
    data[..size].copy_from_slice(&mutant[..size]);
    size
});
