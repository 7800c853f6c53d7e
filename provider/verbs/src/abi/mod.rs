//! The C structures and constants that cross the boundary, under their C names.

#![allow(non_camel_case_types)]

/// Declares C structures and constants, and for tests, what C must say about them.
macro_rules! mirror {
    (
        $($(#[$doc:meta])* struct $name:ident { $($field:ident: $type:ty,)* })*
        $(const $constant:ident: $constant_type:ty = $value:expr;)*
    ) => {
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name {
                $(pub $field: $type,)*
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: a C structure of integers and pointers, for which zero is valid.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*
        $(pub const $constant: $constant_type = $value;)*

        /// Conditions in C. A member whose name starts with `_` stands in for several.
        #[cfg(test)]
        pub(super) fn claims() -> Vec<String> {
            let mut claims = Vec::new();
            claims.extend_from_slice(&[$(format!("{} == {}", stringify!($constant), $constant)),*]);
            $(
                let name = stringify!($name);
                claims.push(super::tests::size_claim(name, size_of::<$name>()));
                $(claims.extend(super::tests::member_claim(
                    name,
                    stringify!($field).trim_start_matches("r#"),
                    std::mem::offset_of!($name, $field),
                    size_of::<$type>(),
                ));)*
            )*
            claims
        }
    };
}

mod codes;
pub mod driver;
mod extended;
pub mod kernel;
pub mod rdma_cm;
pub mod rfxdv;
pub mod verbs;

#[cfg(test)]
mod tests;
