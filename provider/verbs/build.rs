fn main() {
    // With a SONAME, the preloaded copy also serves a program that links with -lrfx.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,librfx.so.1");
    // libibverbs keeps pointers into this library.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // The loader looks for that name, also for a program that was linked in the target directory.
    let out = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    if let Some(products) = out.ancestors().find(|directory| directory.join("deps").is_dir()) {
        let _ = std::os::unix::fs::symlink("librfx.so", products.join("librfx.so.1"));
    }
    println!("cargo::rerun-if-changed=build.rs");
}
