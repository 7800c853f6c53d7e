//! The crate's modules form layers, so that none imports another in a loop.

use std::fs;
use std::path::{Path, PathBuf};

/// The words of `text` from `start` up to the end of the path or the list of paths there.
fn words_after<'a>(text: &'a str, start: &'a str) -> impl Iterator<Item = Vec<&'a str>> {
    let is_word = |character: char| character.is_alphanumeric() || character == '_';
    text.split(start).skip(1).map(move |rest| {
        let paths = rest.strip_prefix('{').and_then(|list| list.split(';').next());
        let first_word = |path: &'a str| path.trim().split(|it| !is_word(it)).next().unwrap();
        paths.map_or(vec![first_word(rest)], |paths| paths.split(',').map(first_word).collect())
    })
}

fn files_of(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_of(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

#[test]
fn each_module_uses_only_those_that_are_declared_before_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let root = fs::read_to_string(source.join("lib.rs")).unwrap();
    let product = root.split("#[cfg(all(test").next().unwrap();
    let declared = |line: &'_ str| Some(line.split_once("mod ")?.1.strip_suffix(';')?.to_owned());
    let layers: Vec<_> = product.lines().filter_map(declared).collect();
    assert!(layers.len() > 10, "{layers:?}");

    for (height, layer) in layers.iter().enumerate() {
        // What the higher modules are called, and what the crate's root takes from them.
        let mut higher: Vec<&str> = layers[height + 1..].iter().map(String::as_str).collect();
        let exports: Vec<_> = higher.iter().map(|module| format!("pub use {module}::")).collect();
        higher.extend(exports.iter().flat_map(|start| words_after(&root, start)).flatten());
        for file in files_of(&source.join(layer)) {
            let text = fs::read_to_string(&file).unwrap();
            let lines = text.lines().take_while(|line| !line.starts_with("mod tests"));
            let code: String = lines.filter(|line| !line.trim().starts_with("//")).collect();
            let mut used = words_after(&code, "crate::").flatten();
            let upward = used.find(|name| !name.is_empty() && higher.contains(name));
            assert_eq!(upward, None, "{} reaches up", file.display());
        }
    }
}
