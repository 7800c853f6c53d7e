//! Outside text and figures, as a report shows them.

/// Makes text from outside fit to print: one short line that a terminal does not act on.
pub fn tame(text: &str) -> String {
    const LONGEST: usize = 300;
    let mut tamed = String::with_capacity(text.len().min(LONGEST));
    for (count, character) in text.chars().enumerate() {
        match character {
            _ if count == LONGEST => return tamed + "...",
            ' '..='~' => tamed.push(character),
            // It escapes all that is not printable, such as marks that turn the text around.
            _ => tamed.extend(character.escape_debug()),
        }
    }
    tamed
}

/// "1 host" or "2 hosts".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outside_text_stays_one_short_line() {
        assert_eq!(tame("é \"a\"\x1b[2J\n\u{9b}\u{202e}"), r#"é "a"\u{1b}[2J\n\u{9b}\u{202e}"#);
        assert_eq!(tame(&"é".repeat(1000)), "é".repeat(300) + "...");
    }
}
