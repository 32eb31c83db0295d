//! The derive macros of `telpher-datatype`. Use them through that crate, or through `telpher`.

mod input;

use input::{Field, Struct};
use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{DeriveInput, Error, Result, parse_macro_input, parse_quote};

/// Describes a struct by its fields, in the order of their declaration, leaving out padding.
///
/// | Attribute | On | Effect |
/// | --- | --- | --- |
/// | `#[telpher(skip)]` | a field | It is neither sent nor received, and can be of any type. |
/// | `#[telpher(crate = path)]` | the struct | Names `telpher_datatype`, where neither it nor `telpher` is a dependency. |
#[proc_macro_derive(Element, attributes(telpher))]
pub fn derive_element(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    let input = parse_macro_input!(input as DeriveInput);
    Struct::parse(&input)
        .map(|input| element(&input, false))
        .unwrap_or_else(Error::into_compile_error)
        .into()
}

/// Marks a `#[repr(C)]` struct of plain fields, without padding, as plain data. It implements `Element` too.
#[proc_macro_derive(Plain, attributes(telpher))]
pub fn derive_plain(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    let input = parse_macro_input!(input as DeriveInput);
    Struct::parse(&input)
        .and_then(|input| plain(&input))
        .unwrap_or_else(Error::into_compile_error)
        .into()
}

fn element(Struct { input, fields, root, .. }: &Struct<'_>, is_plain: bool) -> TokenStream {
    let name = &input.ident;
    let (members, types): (Vec<_>, Vec<_>) =
        fields.iter().map(|Field { member, ty }| (member, *ty)).unzip();

    let mut generics = input.generics.clone();
    if !generics.params.is_empty() {
        let bounds = &mut generics.make_where_clause().predicates;
        bounds.push(parse_quote!(Self: ::core::marker::Send + ::core::marker::Sync + 'static));
        bounds.extend(
            types.iter().map(|ty| -> syn::WherePredicate { parse_quote!(#ty: #root::Element) }),
        );
    }
    let (parameters, arguments, bounds) = generics.split_for_impl();

    // The fields of a struct are disjoint and the compiler gives their offsets, so the layout covers, once each, just
    // the bytes that the fields' own implementations vouch for.
    quote! {
        #[automatically_derived]
        unsafe impl #parameters #root::Element for #name #arguments #bounds {
            const PLAIN: bool = #is_plain;
            const SEQUENCE: #root::derived::Sequence =
                #root::derived::Sequence::EMPTY #(.then(<#types as #root::Element>::SEQUENCE))*;

            fn describe() -> ::core::result::Result<#root::Datatype, #root::Error> {
                #root::derived::describe_struct::<Self>(&[
                    #((::core::mem::offset_of!(Self, #members), #root::Datatype::of::<#types>()),)*
                ])
            }
        }
    }
}

fn plain(parsed: &Struct<'_>) -> Result<TokenStream> {
    let Struct { input, fields, root, .. } = parsed;
    let name = &input.ident;
    if let Some(span) = parsed.skipped {
        return Err(Error::new(
            span,
            "every byte of a `Plain` type is sent: to skip a field, derive `Element` instead",
        ));
    } else if !input.generics.params.is_empty() {
        let message = "a generic struct cannot be checked for padding: derive `Element` instead";
        return Err(Error::new_spanned(&input.generics, message));
    } else if !parsed.keeps_order {
        return Err(Error::new_spanned(
            name,
            "`Plain` needs `#[repr(C)]`, so that the fields lie in the order declared",
        ));
    }

    let element = element(parsed, true);
    let sizes = fields
        .iter()
        .map(|Field { ty, .. }| quote_spanned!(ty.span()=> #root::derived::size_of_plain::<#ty>()));
    let padded =
        format!("`{name}` has padding: reorder its fields, or derive `Element` instead of `Plain`");
    Ok(quote! {
        #element

        const _: () = ::core::assert!(::core::mem::size_of::<#name>() == 0 #(+ #sizes)*, #padded);

        #[automatically_derived]
        unsafe impl #root::Plain for #name {}
    })
}
