/** What the options of the brokers' factories have in common. */
import {
  anObject,
  checkOptions,
  either,
  invalidOption,
  oneOf,
  type Rule,
  type Rules,
  rule,
  secret,
  someText,
} from "../support/options.ts";

export const someUrls: Rule = either(
  someText,
  rule("an array of them", (value) => Array.isArray(value) && value.length > 0 && value.every(someText.accepts)),
);
export const aPassword: Rule = secret(rule("a string that is not empty", someText.accepts));
export const aTlsSetting: Rule = secret(either(oneOf(true), anObject));

/** A factory's argument, checked. A string stands for the option `url`. */
export function readOptions<Options extends { url?: unknown }>(
  factory: string,
  urlOrOptions: string | Options,
  rules: Rules<Options>,
): Options {
  const options = typeof urlOrOptions === "string" ? ({ url: urlOrOptions } as Options) : urlOrOptions;
  checkOptions(factory, options, rules);
  return options;
}

/** A connection or pool of the user's own has its settings already, so those in `dialling` would be ignored. */
export function refuseBeside<Options>(
  factory: string,
  options: Options,
  own: keyof Options & string,
  dialling: readonly (keyof Options & string)[],
): void {
  const clash = options[own] && dialling.find((name) => options[name] !== undefined);
  if (clash) throw invalidOption(`${factory} takes a ${own} or "${clash}", not both. Set it on the ${own}.`);
}

export interface Login {
  readonly user: string;
  readonly password: string;
}

/**
 * Undefined if the text is no URL or `read` throws, since those errors quote the URL, password and all. `read` must
 * refuse parts that it has no use for: an unescaped "/", "?" or "#" in a password leaves some of it in the host.
 */
export function readUrl<T>(text: string, read: (url: URL, login: Login) => T | undefined): T | undefined {
  try {
    const url = new URL(text);
    return read(url, { user: decodeURIComponent(url.username), password: decodeURIComponent(url.password) });
  } catch {
    return undefined;
  }
}
