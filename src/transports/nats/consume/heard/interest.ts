import { matcherOf, outermost } from "../../../../event/patterns.ts";
import { escapeName } from "../../../../kit/names.ts";
import type { Interest } from "../../../../port/driver.ts";
import type { Names, SubjectAddress } from "../../storage/names.ts";

const wordWise = new WeakMap<Interest, Interest>();

/** A subject's wildcard stands for whole words, so a prefix that ends in a colon loses its last. Undefined for all. */
export function byWords(interest: Interest): Interest | undefined {
  if (!wordWise.has(interest)) {
    const patterns = outermost(interest.patterns.map((pattern) => pattern.replace(/[^.]*\*$/, "*")));
    wordWise.set(interest, { group: interest.group, patterns });
  }
  const widened = wordWise.get(interest);
  return widened?.patterns.includes("*") ? undefined : widened;
}

export function hearing({ group, patterns }: Interest): (address: SubjectAddress) => boolean {
  const binds = matcherOf(patterns);
  return ({ type, to }) => (to === undefined ? binds(type) : to === group);
}

/** What a group hears of a route. No `*` stands beside a word, which servers before 2.12.4 can get wrong. */
export function routeFilters(names: Names, route: number, { group, patterns }: Interest): string[] {
  const heard = patterns.map((pattern) => names.event("events", route, undefined, pattern.replace("*", ">")));
  return [...heard, names.event("events", route, group, ">")];
}

interface SweepFilter {
  readonly filter: string;
  matches(address: SubjectAddress): boolean;
}

/** What a group hears of all routes. A type's filter takes any addressee, so that a mark can match it. */
export function sweepFilters(names: Names, { group, patterns }: Interest): SweepFilter[] {
  const ofTypes = patterns.map((pattern): SweepFilter => {
    const binds = matcherOf([pattern]);
    return { filter: names.subject("events", `*.*.${pattern.replace("*", ">")}`), matches: ({ type }) => binds(type) };
  });
  return [
    ...ofTypes,
    { filter: names.subject("events", `*.${escapeName(group)}.>`), matches: ({ to }) => to === group },
  ];
}
