//! What must hold of any bytes given to the decoder. The property tests use it too.

use telpher_datatype::{Datatype, Element, Error, Isa, Op, Reduction, Signature};

/// The largest layout that is checked byte by byte.
const SMALL: usize = 1 << 14;

#[derive(Clone, Default, Element)]
struct Padded(u16, bool);

/// Decodes `bytes` and, if they are a layout, uses it as the target of a one-sided operation would.
pub fn wire_form(bytes: &[u8]) {
    let Ok(layout) = Datatype::decode(bytes) else { return };
    let measures = |of: &Datatype| {
        (
            of.size(),
            of.lower_bound(),
            of.extent(),
            of.true_lower_bound(),
            of.true_extent(),
            of.signature(),
        )
    };
    assert_eq!(measures(&Datatype::decode(&layout.encode()).unwrap()), measures(&layout));
    assert!(format!("{layout:?}").len() < 1 << 16);

    // A window with no byte to spare, so that a sanitizer sees any stray access.
    let low = layout.true_lower_bound();
    let Ok(layout) = layout.hindexed_block(1, &[low.wrapping_neg()]) else { return };
    let mut window: Vec<_> =
        (0..layout.true_extent().min(SMALL)).map(|i| (i % 251) as u8).collect();
    let Ok(view) = layout.view(&window) else {
        return assert!(layout.true_extent() > SMALL || low == isize::MIN);
    };
    let _ = layout.view(&vec![Padded::default(); window.len().div_ceil(4)]);
    if view.len() > SMALL {
        view.pack(view.len() - SMALL, &mut [0; SMALL]);
        return assert_eq!(layout.view_mut(&mut window).unwrap_err(), Error::Overlap);
    }

    let mut offsets = Vec::new();
    layout.runs().for_each(|at, len| offsets.extend(at.cast_unsigned()..at.cast_unsigned() + len));
    let packed: Vec<_> = offsets.iter().map(|&at| window[at]).collect();
    Isa::available().for_each(|isa| assert!(view.clone().with_isa(isa).to_vec() == packed));

    let (mut expected, mut covered) = (vec![0; window.len()], vec![false; window.len()]);
    offsets.iter().for_each(|&at| (expected[at], covered[at]) = (window[at], true));
    window.fill(0);
    let into = layout.view_mut(&mut window);
    assert_eq!(into.is_ok(), covered.iter().filter(|covered| **covered).count() == offsets.len());
    let Ok(mut into) = into else { return };
    let cut = bytes.len() % (packed.len() + 1);
    let _ = into.accepts(Signature::of::<i16>(), cut);
    into.unpack(cut, &packed[cut..]);
    into.unpack(0, &packed[..cut]);
    if let Ok(mut reducer) = into.reducer(Reduction::of::<i32>(Op::BitOr).unwrap()) {
        reducer.reduce(cut, &packed[cut..]).unwrap();
    }
    assert!(window == expected);
}
