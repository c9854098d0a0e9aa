//! A lossless form of PTX that compresses to less than half the size of the text. xtask includes this file too.
//!
//! Most of the text's entropy is in the numbers of its virtual registers and labels. This form has the text with a mark
//! in place of each, then a zero, and then each number as its distance from an earlier one.

const MARK: u8 = 1;
/// A register whose number is this close to that of its class's latest result is counted from there.
const NEAR: i64 = 4;
const OPERANDS: usize = 1 << 12;

/// Follows the marked text, and remembers the numbers that the next may be close to.
struct History {
    /// For each hash of an opcode and a place among its operands, the latest number.
    operands: Vec<i64>,
    /// For each class, which is the byte before a mark, the latest first operand.
    results: [i64; 256],
    opcode: usize,
    is_in_opcode: bool,
    place: usize,
    class: usize,
}

impl History {
    fn new() -> Self {
        Self { operands: vec![0; OPERANDS], results: [0; 256], opcode: 0, is_in_opcode: true, place: 0, class: 0 }
    }

    /// Takes a byte that is no mark.
    fn follow(&mut self, byte: u8) {
        self.class = byte as usize;
        match byte {
            b'\n' => (self.opcode, self.is_in_opcode, self.place) = (0, true, 0),
            b' ' => self.is_in_opcode = false,
            _ if self.is_in_opcode => self.opcode = (self.opcode * 31 + self.class) % OPERANDS,
            _ => (),
        }
    }

    /// `number` gets the latest result and the latest operand in this place, and returns the mark's number.
    fn mark(&mut self, number: impl FnOnce(i64, i64) -> i64) -> i64 {
        let operand = &mut self.operands[(self.opcode + 131 * self.place + 977 * self.class) % OPERANDS];
        *operand = number(self.results[self.class], *operand);
        if self.place == 0 {
            self.results[self.class] = *operand;
        }
        self.place += 1;
        *operand
    }
}

/// `ptx` has neither of the bytes 0 and 1.
#[allow(dead_code, reason = "only xtask encodes")]
pub fn encode(ptx: &str) -> Vec<u8> {
    let (mut text, mut numbers, mut history) = (Vec::new(), Vec::new(), History::new());
    let (bytes, mut at, mut is_in_name) = (ptx.as_bytes(), 0, false);
    while at < bytes.len() {
        let byte = bytes[at];
        if !(is_in_name && matches!(byte, b'1'..=b'9')) {
            is_in_name = matches!(byte, b'%' | b'$') || is_in_name && (byte.is_ascii_alphanumeric() || byte == b'_');
            text.push(byte);
            history.follow(byte);
            at += 1;
            continue;
        }
        let digits = bytes[at..].iter().take(9).take_while(|byte| byte.is_ascii_digit()).count();
        let number = bytes[at..at + digits].iter().fold(0, |number, digit| 10 * number + i64::from(digit - b'0'));
        history.mark(|result, operand| {
            let zigzag = |distance: i64| (distance << 1) ^ (distance >> 63);
            let is_near = (number - result).abs() <= NEAR;
            let mut code = if is_near { zigzag(number - result) } else { 2 * NEAR + 1 + zigzag(number - operand) };
            while code >= 128 {
                numbers.push(code as u8 | 128);
                code >>= 7;
            }
            numbers.push(code as u8);
            number
        });
        text.push(MARK);
        at += digits;
    }
    [text, numbers].join(&0)
}

/// The inverse of [`encode`].
#[allow(dead_code, reason = "only the library decodes")]
pub fn decode(encoded: &[u8]) -> Vec<u8> {
    let end = encoded.iter().position(|&byte| byte == 0).unwrap_or(encoded.len());
    let mut codes = encoded[end..]
        .split_first()
        .map_or(&[][..], |(_, numbers)| numbers)
        .split_inclusive(|&byte| byte < 128)
        .map(|bytes| bytes.iter().rfold(0, |code, byte| code << 7 | i64::from(byte & 127)));
    let (mut ptx, mut history) = (Vec::with_capacity(2 * end), History::new());
    for &byte in &encoded[..end] {
        if byte != MARK {
            ptx.push(byte);
            history.follow(byte);
            continue;
        }
        let distance = |zigzag: i64| (zigzag >> 1) ^ -(zigzag & 1);
        let number = history.mark(|result, operand| match codes.next().unwrap_or(0) {
            code if code <= 2 * NEAR => result + distance(code),
            code => operand + distance(code - 2 * NEAR - 1),
        });
        ptx.extend(number.to_string().bytes());
    }
    ptx
}

#[cfg(test)]
mod tests {
    #[test]
    fn decoding_gives_the_text_back() {
        let ptx = ".reg .b32 %r<99>;\n$L__BB0_12:\n\tadd.s32 \t%r70, %r69, 15;\n\t@%p3 bra $L__BB0_700;\n\
                   \tadd.s32 \t%r0, %r007, %r12345678901234;\n\tmov.b64 %rd5, {%r999999999,%r1};%r8";
        let encoded = super::encode(ptx);
        assert!(encoded.starts_with(b".reg .b32 %r<99>;\n$L__BB0_\x01:\n\tadd.s32 \t%r\x01, %r\x01, 15;"));
        assert_eq!(super::decode(&encoded), ptx.as_bytes());
    }
}
