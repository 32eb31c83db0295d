//! Segments, streams, sinks and users' packers.

use std::io;
use std::ops::Range;
use std::task::{Context, Poll};

use futures::channel::mpsc;
use futures::{FutureExt, SinkExt, StreamExt, TryStreamExt, stream};
use telpher_datatype::{
    Datatype, Error, Op, Pack, Plain, Reducer, Reducible, Reduction, Segment, Segments, Signature,
    StreamPacker, View, ViewMut, bytes_of,
};

use crate::model::{check_transfers, noise};
use crate::{f64s, i32s};

const SIZES: [usize; 6] = [1, 3, 7, 13, 4095, 8252];

/// Runs a future that has nothing to wait for.
fn now<T>(future: impl Future<Output = T>) -> T {
    future.now_or_never().expect("it is ready")
}

fn triples(count: usize) -> Datatype {
    f64s().vector(count, 3, 5).unwrap()
}

fn sum_into<T: Reducible>(into: ViewMut<'_>) -> Result<Reducer<'_>, Error> {
    into.reducer(Reduction::of::<T>(Op::Sum)?)
}

fn records(count: usize) -> (Datatype, Vec<isize>) {
    let record = Datatype::structure(&[(1, 0, &i32s()), (1, 8, &f64s())]).unwrap();
    let layout = record.contiguous(count).unwrap();
    (layout, (0..16 * count as isize).filter(|at| at % 16 / 4 != 1).collect())
}

#[test]
fn segments_may_end_inside_an_element() {
    check_transfers(&triples(1000), &Vec::from_iter((0..40_000).filter(|at| at % 40 < 24)), &SIZES);
    let (layout, offsets) = records(1000);
    check_transfers(&layout, &offsets, &SIZES);
}

/// Fifteen columns are copied eight, four, two and one at a time.
#[test]
fn columns_of_a_wide_array_move_just_their_bytes() {
    for (size, columns) in [1, 2, 4, 8, 16].into_iter().flat_map(|size| [(size, 2), (size, 15)]) {
        let (rows, row) = (37, 17 * size + 64);
        let value = Datatype::of::<u8>().contiguous(size as usize).unwrap();
        let layout = value.strided(&[columns as usize, rows as usize], &[size, row]).unwrap();
        let starts = (0..columns).flat_map(|x| (0..rows).map(move |y| x * size + y * row));
        check_transfers(&layout, &Vec::from_iter(starts.flat_map(|at| at..at + size)), &SIZES);
    }
}

#[test]
fn every_offset_and_length_moves_just_its_bytes() {
    let (layout, offsets) = records(4);
    let source = noise(64, 1);
    for (start, end) in (0..=48).flat_map(|end| (0..=end).map(move |start| (start, end))) {
        let (mut segment, mut into, mut expected) = (vec![0; end - start], [0; 64], [0; 64]);
        layout.view(&source).unwrap().pack(start, &mut segment);
        layout.view_mut(&mut into).unwrap().unpack(start, &segment);
        offsets[start..end].iter().for_each(|&at| expected[at as usize] = source[at as usize]);
        assert_eq!(into, expected, "{start}..{end}");
    }
}

#[test]
fn a_sum_in_reversed_segments_equals_one_at_once() {
    let message: Vec<f64> = (0..3000).map(|i| f64::from(i) / 7.0).collect();
    let expected: Vec<_> =
        (0..5000).map(|i| if i % 5 < 3 { 0.1 + message[i / 5 * 3 + i % 5] } else { 0.1 }).collect();
    for size in SIZES {
        let mut values = vec![0.1; 5000];
        let sum = sum_into::<f64>(triples(1000).view_mut(&mut values).unwrap()).unwrap();
        let segments: Vec<_> = now(View::from(&message).segments(size).collect());
        now(stream::iter(segments.into_iter().rev()).forward(sum)).unwrap();
        assert!(values == expected, "in segments of {size}");
    }
}

/// The packed form of a struct of an `i32` and an `f64`.
#[derive(Clone, Copy, Plain)]
#[repr(C, packed)]
struct Record(i32, f64);

/// Sums `segments` of a message into `layout`, whose elements are at `places`, and checks that just those that have
/// arrived whole have changed.
fn check_sum<T: Plain>(
    (layout, places): &(Datatype, Vec<usize>),
    value: fn(usize) -> T,
    add: fn(T, T) -> T,
    reducer: impl for<'a> Fn(ViewMut<'a>) -> Result<Reducer<'a>, Error>,
    segments: &[Range<usize>],
) {
    let size = size_of::<T>();
    let message = Vec::from_iter((0..places.len()).map(value));
    let mut arrived = vec![0; places.len()];
    segments.iter().cloned().flatten().for_each(|at| arrived[at / size] += 1);

    let [mut memory, mut expected] = [(); 2].map(|()| vec![0x55; places[places.len() - 1] + 64]);
    for (i, &at) in places.iter().enumerate() {
        let old = value(i + 5);
        let new = if arrived[i] == size { add(old, message[i]) } else { old };
        memory[at..][..size].copy_from_slice(bytes_of(&[old]));
        expected[at..][..size].copy_from_slice(bytes_of(&[new]));
    }
    let mut sum = reducer(layout.view_mut(&mut memory).unwrap()).unwrap();
    for segment in segments {
        sum.reduce(segment.start, &bytes_of(&message)[segment.clone()]).unwrap();
    }
    assert_eq!(sum.finish().is_ok(), arrived.iter().all(|bytes| bytes % size == 0));
    assert!(memory == expected, "{layout:?} in {:?}", &segments[..segments.len().min(3)]);
}

/// Sums into a vector, into structs, and into each field of padded structs. `cut` lists ways to segment a length.
fn check_sums(count: usize, cut: impl Fn(usize) -> Vec<Vec<Range<usize>>>) {
    let every_16 = |of: Datatype, first: usize| {
        let layout = of.hvector(count, 1, 16).unwrap().hindexed_block(1, &[first as isize]);
        (layout.unwrap(), Vec::from_iter((0..count).map(|i| first + 16 * i)))
    };
    fn add(a: Record, b: Record) -> Record {
        Record(a.0 + b.0, a.1 + b.1)
    }

    let vector = (triples(count), Vec::from_iter((0..3 * count).map(|i| i / 3 * 40 + i % 3 * 8)));
    for floats in [vector, every_16(f64s(), 8)] {
        for segments in cut(floats.0.size()) {
            check_sum(&floats, |i| i as f64 / 7.0, |a, b| a + b, sum_into::<f64>, &segments);
        }
    }
    let integers = every_16(i32s(), 0);
    for segments in cut(integers.0.size()) {
        check_sum(&integers, |i| -99 * i as i32, |a, b| a + b, sum_into::<i32>, &segments);
    }
    let structs = every_16(Datatype::of::<Record>(), 0);
    for segments in cut(structs.0.size()) {
        let value = |i| Record(-99 * i as i32, i as f64 / 7.0);
        check_sum(&structs, value, add, |into| into.reducer_with(add), &segments);
    }
}

#[test]
fn structs_and_their_fields_sum_in_reversed_segments() {
    check_sums(1000, |len| {
        let reversed = |size| (0..len).step_by(size).rev().map(move |at| at..len.min(at + size));
        SIZES.map(|size| reversed(size).collect()).into()
    });
}

#[test]
fn every_offset_and_length_sums_just_its_whole_elements() {
    check_sums(4, |len| {
        let ranges = (0..=len).flat_map(|end| (0..=end).map(move |start| start..end));
        let alone_or_with_the_rest = |range: Range<usize>| {
            [vec![range.end..len, range.clone(), 0..range.start], vec![range]]
        };
        ranges.flat_map(alone_or_with_the_rest).collect()
    });
}

#[test]
fn a_struct_that_padding_splits_is_not_one_element_of_a_sum() {
    let (layout, mut memory) = (records(4).0, [0_u8; 64]);
    let built_in = sum_into::<f64>(layout.view_mut(&mut memory).unwrap());
    assert!(matches!(built_in.unwrap_err(), Error::Mismatch { .. }));
    let closure = layout.view_mut(&mut memory).unwrap().reducer_with(|a: Record, _| a);
    assert_eq!(closure.unwrap_err(), Error::PartialElement { size: 12 });
}

#[test]
fn a_short_message_changes_just_its_bytes_and_half_an_element_is_never_applied() {
    let mut bytes = vec![0_u8; 40_000];
    let mut into = triples(1000).view_mut(&mut bytes).unwrap();
    assert!(into.accepts(Signature::BYTES, 16) && !into.accepts(Signature::BYTES, 20));
    into.unpack(0, &[9; 20]);
    assert!(bytes[..20] == [9; 20] && bytes[20..].iter().all(|byte| *byte == 0));

    let mut values = [0.1; 10];
    let mut sum = sum_into::<f64>(triples(2).view_mut(&mut values).unwrap()).unwrap();
    sum.reduce(0, &bytes_of(&[0.3; 3])[..20]).unwrap();
    assert!(now(sum.close()).is_err());
    assert_eq!(sum.finish(), Err(Error::PartialElement { size: 8 }));
    assert_eq!(values[..4], [0.1 + 0.3, 0.1 + 0.3, 0.1, 0.1]);
}

#[test]
fn two_sides_may_use_different_layouts_whose_handles_are_gone() {
    let (from, mut into) = ([1, 2, 3, 4, 5, 6], [0; 12]);
    let transposed = i32s().strided(&[3, 2], &[4, 12]).unwrap().view(&from).unwrap();
    let scattered = i32s().indexed(&[1, 3, 2], &[11, 0, 6]).unwrap().view_mut(&mut into).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| now(transposed.segments(5).forward(scattered))).join()
    })
    .unwrap()
    .unwrap();
    assert_eq!(into, [4, 2, 5, 0, 0, 0, 3, 6, 0, 0, 0, 1]);
}

#[test]
fn a_segment_past_the_end_is_refused() {
    let mut values = [0.0; 10];
    let mut into = triples(2).view_mut(&mut values).unwrap();
    assert_eq!(into.try_unpack(41, &[1; 8]), Err(Error::PastEnd { offset: 41, len: 8, total: 48 }));
    assert!(now(into.send(Segment { offset: usize::MAX, bytes: vec![1; 2] })).is_err());
    let mut sum = sum_into::<f64>(into).unwrap();
    assert!(matches!(sum.reduce(48, &[1; 8]), Err(Error::PastEnd { .. })));
    drop(sum);
    assert_eq!(values, [0.0; 10]);
}

#[test]
#[should_panic = "a segment of 2 bytes at offset 47 does not fit in a message of 48 bytes"]
fn packing_past_the_end_panics() {
    triples(2).view(&[0.0; 10]).unwrap().pack(47, &mut [0; 2]);
}

#[test]
fn a_stream_is_packed_as_its_chunks_come() {
    let (chunks, source) = mpsc::unbounded::<&[u8]>();
    let mut segments = Segments::new(StreamPacker::new(7, source.map(Ok)), 4);
    for chunk in [&b"t"[..], b"", b"el"] {
        chunks.unbounded_send(chunk).unwrap();
        assert!(segments.next().now_or_never().is_none());
    }
    chunks.unbounded_send(b"pher").unwrap();
    let mut text = [0; 7];
    now(segments.forward(ViewMut::from(&mut text))).unwrap();
    assert_eq!(&text, b"telpher");
}

#[test]
fn a_stream_of_the_wrong_length_fails_after_what_it_had() {
    let broken = || Err(io::ErrorKind::BrokenPipe.into());
    for (last, kind) in [
        (None, io::ErrorKind::UnexpectedEof),
        (Some(Ok("cde")), io::ErrorKind::InvalidData),
        (Some(broken()), io::ErrorKind::BrokenPipe),
    ] {
        let mut packer = StreamPacker::new(4, stream::iter([Ok("ab")].into_iter().chain(last)));
        let mut pack = |offset| {
            now(std::future::poll_fn(|cx| packer.poll_pack(cx, offset, &mut [0; 4])))
                .map_err(|error| error.kind())
        };
        assert_eq!(
            [pack(0), pack(2), pack(0)],
            [Ok(2), Err(kind), Err(io::ErrorKind::NotSeekable)]
        );
    }
}

#[test]
fn a_packer_that_miscounts_ends_its_stream_with_an_error() {
    struct Claims(usize);
    impl Pack for Claims {
        fn len(&self) -> usize {
            8
        }

        fn poll_pack(
            &mut self,
            _: &mut Context<'_>,
            _: usize,
            _: &mut [u8],
        ) -> Poll<io::Result<usize>> {
            Poll::Ready(Ok(self.0))
        }
    }
    for claim in [0, 5] {
        let mut segments = Segments::new(Box::new(Claims(claim)) as Box<dyn Pack>, 4);
        assert!(now(segments.try_next()).is_err() && now(segments.next()).is_none());
    }
}
