# yaml-language-server: $schema=protocol.schema.json
#
# A support agent that books, changes and cancels flights: the airline domain of tau-bench
# (https://github.com/sierra-research/tau-bench). These are the rules of its policy that show in tool calls.
# docs/audit.md lists those that do not, and what this file finds in recorded conversations.
#
# That airline's clock is fixed at 2024-05-15 15:00. With a real one, pass the two dates in
# cancel_reservation as labels, and read them as labels.today and labels.a_day_ago.
version: "1.0"
task: airline

tools:
  "*":
    error_when: text.startsWith("Error")

  get_user_details:
    idempotent: true
    constraints:
      grounded: [user_id]
    sets:
      # Free bags for each traveller in basic economy, economy and business.
      free_bags: >-
        {"regular": {"basic_economy": 0, "economy": 1, "business": 2},
         "silver": {"basic_economy": 1, "economy": 2, "business": 3},
         "gold": {"basic_economy": 2, "economy": 3, "business": 3}}[result.membership]

  get_reservation_details:
    idempotent: true
    constraints:
      grounded: [reservation_id]
    # `results` has only the last reservation that was read, and an agent often reads several before it acts.
    # This keeps each one as it was last seen. No trip can be changed until it has been read, or booked here.
    sets: &keep_reservation
      trips: >-
        [result] + (has(vars.trips) ? vars.trips.filter(t, t.reservation_id != result.reservation_id) : [])

  book_reservation:
    spec:
      input:
        type: object
        required: [user_id, cabin, flights, passengers, payment_methods, total_baggages, nonfree_baggages]
        properties:
          passengers:
            type: array
            minItems: 1
            maxItems: 5
            items: {type: object, required: [first_name, last_name, dob]}
          payment_methods:
            type: array
            allOf:
              - {contains: {properties: {payment_id: {pattern: ^certificate_}}}, minContains: 0, maxContains: 1}
              - {contains: {properties: {payment_id: {pattern: ^credit_card_}}}, minContains: 0, maxContains: 1}
              - {contains: {properties: {payment_id: {pattern: ^gift_card_}}}, minContains: 0, maxContains: 3}
    constraints:
      after: [get_user_details]
      grounded: [user_id, flights.flight_number]
      # It is paid from the customer's profile, and exactly the bags past the allowance are charged.
      requires: >-
        args.payment_methods.all(p, p.payment_id in results.get_user_details.payment_methods)
        && [args.total_baggages - vars.free_bags[args.cabin] * size(args.passengers)].all(extra,
        args.nonfree_baggages == (extra > 0 ? extra : 0))
    sets: *keep_reservation

  update_reservation_flights:
    spec:
      input:
        type: object
        required: [reservation_id, cabin, flights, payment_id]
        properties:
          payment_id: {type: string, pattern: ^(credit_card|gift_card)_}
    constraints:
      grounded: [payment_id, flights.flight_number]
      # A basic economy trip can move to another cabin, but only on the flights that it has.
      requires: >-
        has(vars.trips) &&
        vars.trips.exists(t, t.reservation_id == args.reservation_id && (t.cabin != "basic_economy"
        || (size(args.flights) == size(t.flights) && t.flights.all(old,
        args.flights.exists(f, f.flight_number == old.flight_number && f.date == old.date)))))
    sets: *keep_reservation

  update_reservation_baggages:
    constraints:
      grounded: [payment_id]
      # Bags are never removed.
      requires: >-
        has(vars.trips) &&
        vars.trips.exists(t, t.reservation_id == args.reservation_id && args.total_baggages >= t.total_baggages)
    sets: *keep_reservation

  update_reservation_passengers:
    constraints:
      # Who travels can change, but not how many.
      requires: >-
        has(vars.trips) &&
        vars.trips.exists(t, t.reservation_id == args.reservation_id && size(args.passengers) == size(t.passengers))
    sets: *keep_reservation

  cancel_reservation:
    constraints:
      # No leg has been flown, and the trip is under a day old, in business, or insured.
      # A flight that the airline cancelled is a valid reason too, but no tool here reports that.
      requires: >-
        has(vars.trips) &&
        vars.trips.exists(t, t.reservation_id == args.reservation_id
        && t.flights.all(f, f.date >= "2024-05-15")
        && (t.created_at >= "2024-05-14T15:00:00" || t.cabin == "business" || t.insurance == "yes"))

  send_certificate:
    constraints:
      after: [get_user_details]
      grounded: [user_id]
      # $50 per passenger for a delay and $100 for a cancellation, and only for members, the insured, or business.
      requires: >-
        has(vars.trips) &&
        vars.trips.exists(t, t.user_id == args.user_id
        && (args.amount == 50 * size(t.passengers) || args.amount == 100 * size(t.passengers))
        && (results.get_user_details.membership != "regular" || t.insurance == "yes" || t.cabin == "business"))
