//! What depends on the processor: system calls, checkpoints, and the machine code of the hooks.

cfg_select! {
    target_arch = "x86_64" => {
        mod x86_64;
        mod x86_64_copy;
        mod x86_64_local;
        pub use {x86_64::*, x86_64_copy::*, x86_64_local::*};
    }
    target_arch = "aarch64" => {
        mod aarch64;
        pub use aarch64::*;
    }
    _ => {
        compile_error!("rfx runs on x86-64 and AArch64");
    }
}

/// The flag of a signal action that names the code through which its handler returns.
pub const SA_RESTORER: u64 = 0x0400_0000;
