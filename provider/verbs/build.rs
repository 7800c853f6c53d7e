fn main() {
    // With a SONAME, the preloaded copy also serves a program that links with -lrfx.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,librfx.so");
    // libibverbs keeps pointers into this library.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
