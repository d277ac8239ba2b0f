groups:
  - name: tallybayes
    rules:
      - alert: TallybayesAccuracyUnderBaseline
        expr: >
          max by (model) (tallybayes_rolling_accuracy)
            < max by (model) (tallybayes_rolling_majority_accuracy) - 0.01
          and max by (model) (tallybayes_rolling_rows) >= 100
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} does worse than always giving the commonest label."
          action: Look at the missing and unseen rates, then try `evaluate --adaptive` on recent rows.

      - alert: TallybayesAccuracyDropped
        expr: >
          sum by (model) (rate(tallybayes_correct_total[5m]))
            / sum by (model) (rate(tallybayes_scored_total[5m]))
          < sum by (model) (rate(tallybayes_correct_total[1h] offset 5m))
            / sum by (model) (rate(tallybayes_scored_total[1h] offset 5m)) - 0.1
          and sum by (model) (increase(tallybayes_scored_total[5m])) >= 100
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} is over ten points less accurate than in the hour before."
          action: Ask what changed at the producers; compare the class mix and the unseen rates.

      - alert: TallybayesBacklogOld
        expr: max by (model, stream) (tallybayes_backlog_age_seconds) > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The oldest of the {{ $labels.stream }} of {{ $labels.model }} has waited over a minute."
          action: Read the workers' logs. If they are just busy, add one, or send more rows per entry.

      - alert: TallybayesDeadLetters
        expr: sum by (model) (increase(tallybayes_dead_letters_total[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} is rejecting rows."
          action: Run `tallybayes dead MODEL`, mend the producer or the spec, then `--replay`.

      - alert: TallybayesSlowAnswers
        expr: >
          histogram_quantile(0.99,
            sum by (model, le) (rate(tallybayes_request_seconds_bucket[5m]))) > 0.25
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "One request in a hundred to {{ $labels.model }} takes over 250 ms."
          action: Add a predictor, and look for bulk requests and in Redis's SLOWLOG.

      - alert: TallybayesNoWorker
        expr: >
          max by (model, role) (tallybayes_workers) == 0
          or absent(tallybayes_redis_up)
          or max by (model) (last_over_time(tallybayes_redis_up[1h]))
            unless max by (model) (tallybayes_redis_up)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: 'No {{ or $labels.role "worker" }} is running for {{ or $labels.model "any model" }}.'
          action: Start one, and read why the last one stopped. Events wait in Redis meanwhile.

      - alert: TallybayesRedisDown
        expr: max by (model) (tallybayes_redis_up) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No worker of {{ $labels.model }} can reach Redis."
          action: Bring Redis back. The workers go on by themselves.
