//! Defines functions that stand in for the C library's.

use std::ffi::c_int;

/// Defines a function under each of the names in brackets. Its body gets the next definition of that
/// name, of the version after `@` if there is one.
///
/// The body is an `unsafe` block. It may rely on what the function's manual asks of the caller, and
/// pass those arguments on. It unwinds if the thread is cancelled in the next definition.
macro_rules! stand_in_for {
    ($(fn $names:tt $(@ $version:ident)? ($($parameters:tt)*) -> $result:ty = |$next:ident| $body:block)*) => {$(
        $crate::interpose::stand_in_for!(@each $names [$($version)?] ($($parameters)*) $result, $next $body);
    )*};
    (@each [$($name:ident)+] $version:tt $parameters:tt $result:ty, $next:ident $body:block) => {$(
        $crate::interpose::stand_in_for!(@one $name $version $parameters $result, $next $body);
    )+};
    (@one $name:ident [$($version:ident)?] ($($parameter:ident: $type:ty),*) $result:ty, $next:ident $body:block) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($parameter: $type),*) -> $result {
            const NAME: &std::ffi::CStr =
                match std::ffi::CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                    Ok(name) => name,
                    Err(_) => unreachable!(),
                };
            let next = $crate::interpose::next!(NAME $(@ $version)? as unsafe extern "C-unwind" fn($($type),*) -> $result);
            let Some($next) = next.get() else {
                $crate::boundary::Errno(libc::ENOSYS).set();
                return <$result as $crate::interpose::Outcome>::FAILURE;
            };
            // SAFETY: the caller has kept to the function's manual.
            unsafe { $body }
        }
    };
}
pub(crate) use stand_in_for;

/// What a function of the C library returns.
pub trait Outcome: Copy + PartialEq {
    /// The value that says that `errno` has the cause.
    const FAILURE: Self;

    fn is_failure(self) -> bool {
        self == Self::FAILURE
    }
}

impl Outcome for c_int {
    const FAILURE: Self = -1;
}

impl Outcome for i64 {
    const FAILURE: Self = -1;
}

impl Outcome for isize {
    const FAILURE: Self = -1;
}

impl<T> Outcome for *mut T {
    const FAILURE: Self = std::ptr::null_mut();
}

impl Outcome for () {
    const FAILURE: Self = ();
}
